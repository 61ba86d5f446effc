"""A job's processes.

    worker ── fork server ── reaper ── job ── whatever the job starts

One fork server has loaded the compiled code, and a small one starts users' commands. Neither holds a secret, a thread
or a CUDA context. An attempt's reaper outlives the worker just long enough to kill everything under it.
"""
