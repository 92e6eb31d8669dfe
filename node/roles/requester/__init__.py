"""The requester's role. `job_runner` runs a job, and `task_runner` each of its tasks."""
