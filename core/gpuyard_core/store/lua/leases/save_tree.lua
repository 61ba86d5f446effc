-- Gives the running attempt's job a rank's outputs, or all that it would resume from, in one step.
-- Users see outputs once that attempt has committed. Returns the paths that the tree before it has freed.
-- Preludes: content, even_if_full, lease
local lease = held_lease()
if not lease or not (is_current(lease) or was_cancelled(lease)) then return false end

set_tree(lease.job, args.name, args.tree)
announce(lease.job)
return freed
