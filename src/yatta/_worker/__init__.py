"""All that runs inside a worker, and inside the template that workers are forked from."""
