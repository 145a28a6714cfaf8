"""Several devices and several processes: meshes, the workers of a job, shared data, and pipelines."""
