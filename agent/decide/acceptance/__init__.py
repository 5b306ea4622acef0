"""Whether a node is fit for jobs, judged by `expect` and by the stored results of `accelnode check`."""
