-- Returns those of the paths that no record names, and takes the others out of the trash if they were due.
-- A backup may still need what has lost its record, and a restore stores files before their records.
-- Preludes: content
if call('ZCOUNT', key('backups'), now, '+inf') > 0 or call('EXISTS', key('restoring')) == 1 then return false end

local function is_due(path)
  return tonumber(call('ZSCORE', key('trash'), path) or now + 1) <= now
end

local function is_named(path)
  local content = call('GET', key('path', path))
  if content then
    collect(content)
    return call('EXISTS', key('content', content)) == 1
  end
  local file = string.match(path, '^files/(.+)')
  if file then
    local has_no_job = call('HEXISTS', key('file', file), 'attached') == 1 and call('EXISTS', key('file-jobs', file)) == 0
    if has_no_job and is_due(path) then forget_file(file) end
    return call('EXISTS', key('file', file)) == 1
  end
  local id, name = string.match(path, '^jobs/([^/]+)/(.*)')
  if not id then return not string.find(path, '^content/.') end
  return call('EXISTS', key('job', id)) == 1 and (name == '' or string.find(name, '^log%-') ~= nil)
end

local needless = {}
for _, path in ipairs(args.paths) do
  if not is_named(path) then
    table.insert(needless, path)
  elseif is_due(path) then
    call('ZREM', key('trash'), path)
  end
end
return needless
