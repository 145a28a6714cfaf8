"""What a user can say of a job, in a job file, in flags or from Python."""
