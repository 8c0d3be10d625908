"""The process that faces clients. It serves HTTP, tokenises, decodes images and routes requests to replicas.

A request for generation goes down through these modules, in this order:

1. `http.app` matches the route, and `http.generation` reads the body.
2. `http.openai` or `http.sglang` checks it, and `prompts` turns it into tokens.
3. `http.reply` submits its sequences to `dispatcher`, which has `router` choose a replica for each.
4. `request_table` keeps each sequence, and sends it to the replica's leader once `backlog` has room.

Its tokens come back up through these:

5. `Dispatcher.deliver` gets every message from the workers, and puts each token into the request's `job`.
6. `http.reply` takes the tokens from the job, has `text.stream` turn them into text, and writes the reply.

`controls` pauses, resumes and updates the server, and `watchdog` ends requests that have stalled.
`startup` constructs all of these.
"""
