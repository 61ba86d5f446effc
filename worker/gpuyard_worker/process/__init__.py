"""A job's processes.

    worker ── fork server ── keeper ── job ── whatever the job starts

The fork server has loaded the compiled code, and holds no secret, thread or CUDA context. Each attempt's keeper
outlives the worker just long enough to kill everything under it.
"""
