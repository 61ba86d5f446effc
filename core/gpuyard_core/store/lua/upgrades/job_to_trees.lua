-- Format 1 -> 2 for one job: trees take the place of its outputs' fields and its checkpoints' keys.
-- Preludes: content, even_if_full
local id = args.job
-- Another server may have been quicker, and the job may have saved more since.
if call('EXISTS', key('job', id)) == 0 or call('HEXISTS', key('job', id), 'folder_has_content') == 1 then return end

for name, tree in pairs(args.trees) do set_tree(id, name, tree) end
for _, field in ipairs(args.fields) do call('HDEL', key('job', id), field) end
call('DEL', key('checkpoints', id), key('staged', id))
-- Its files stay where they are, and may outlive it as another job's checkpoints.
call('HSET', key('job', id), 'folder_has_content', 1)
for _, path in ipairs(args.needless) do free(path) end
