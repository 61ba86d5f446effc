-- Stands before the scripts with which a worker acts on one lease. The store's word for a worker's instance is `boot`.

-- Workers in separate containers may see the same card.
local function is_card_taken(booking)
  for _, text in ipairs(booking.gpus[1] and call('HVALS', key('bookings')) or {}) do
    for _, uuid in ipairs(booking.gpus) do
      if string.find(text, uuid, 1, true) and cjson.decode(text).worker ~= booking.worker then return true end
    end
  end
end

-- The holder of an expired lease is back, so that loss was not the job's doing.
-- queued -> running, in the same attempt, if the job has only waited since.
local function resume(lease)
  local id, job, booking = lease.job, load('job', lease.job), lease.booking
  if not job or job.ended_at then return nil end
  call('HINCRBY', key('job', id), 'spent', lease.counted and -1 or 0)
  if job.state ~= 'queued' or job.attempt ~= lease.attempt or job.ranks ~= '1' then return nil end
  if (call('HGET', key('worker', lease.worker), 'boot') or args.instance) ~= args.instance then return nil end
  if is_card_taken(cjson.decode(booking)) then return nil end
  lease.boot, lease.booking, lease.counted = args.instance, nil, nil
  for field, value in pairs(lease) do call('HSET', key('lease', args.lease), field, value) end
  grant(args.lease, args.instance, id, booking, lease_ms())
  call('INCR', key('assignments'))
  call('HDEL', key('job', id), 'report:' .. lease.attempt, 'ended_at:' .. lease.attempt)
  move(id, 'running')
  return lease
end

-- The lease that the caller names, unless it is gone or another's.
local function held_lease()
  local lease = load('lease', args.lease)
  if lease then return lease.boot == args.instance and lease or nil end
  local expired = call('HGET', key('expired', args.instance), args.lease)
  if not expired then return nil end
  call('HDEL', key('expired', args.instance), args.lease)
  return resume(cjson.decode(expired))
end

-- Adds to the owner's recent usage, and to the day's account. The worker says for how long the job has held its
-- booking, since only it knows of a pause or an end during an outage, and its clock is never stepped.
local function charge(lease)
  local charged = tonumber(lease.charged or 0)
  local held = math.max(0, math.min(args.held_ms - charged, now - lease.charged_at))
  call('HSET', key('usage'), lease.owner, usage_of(lease.owner) + lease.weight * held / 1000 .. ' ' .. now)
  for _, unit in ipairs({'cards', 'cores'}) do
    local amount = string.format('%d', lease[unit] * held)
    if amount ~= '0' then call('HINCRBY', key('held', math.floor(now / DAY)), unit .. ' ' .. lease.owner, amount) end
  end
  call('HSET', key('lease', args.lease), 'charged_at', now, 'charged', charged + held)
end

local function show_progress(lease, progress)
  if lease.rank ~= '0' then return end
  if progress then call('HSET', key('job', lease.job), 'progress', progress) else call('HDEL', key('job', lease.job), 'progress') end
end
