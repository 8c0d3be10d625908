"""The process that faces clients: HTTP, text, images, and the routing of requests to replicas."""
