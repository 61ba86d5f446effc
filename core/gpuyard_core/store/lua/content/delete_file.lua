-- Forgets a file and returns the paths that this frees, or returns a job that still needs it.
-- Preludes: content
local file, users = load('file', args.file), call('SMEMBERS', key('file-jobs', args.file))
if not file then return {'ok', {}} end
if args.idle and (#users > 0 or tonumber(file.used_at or now) > now - args.idle * 1000) then return {'ok', {}} end
for _, id in ipairs(users) do
  if not has_ended(id) then return {'in_use', id} end
end

-- A full Redis lets a script add to it once the script has deleted.
forget_file(args.file)
return {'ok', freed}
