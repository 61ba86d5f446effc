"""The worker as a whole: it joins, reports its status, takes assignments, and leaves."""
