"""Starts a job's processes, through a fork server and a reaper, and sees to it that none outlives the job."""
