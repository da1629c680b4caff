"""The training service: the HTTP app, the job store, the queue and the workers."""
