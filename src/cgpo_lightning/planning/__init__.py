"""`cgpo plan`: what a job will take, before any of it is paid for."""
