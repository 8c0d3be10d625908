"""The server: an HTTP front end, and a worker process that schedules and runs the model."""
