-- Every operation of the store. Releases share one Redis, so these names and fields never change.
--
--   lastword:KEY        a hash of token, input and, until the response finishes, request and lease (its end, in ms)
--   lastword:KEY:TOKEN  a list of records. A takeover renames it, so the old holder's append finds no list
--   lastword:background the unfinished background responses' keys, scored by the ends of their leases
--
-- In a cluster the keys of one call must share a slot. So there each name has `{D}:` behind `lastword:`, where D is the
-- first digit of KEY, and there are 16 sets. Times are Redis's own, so the replicas' clocks need not agree.

local operation = ARGV[1]

-- KEYS has lists, and ARGV an index and a record for each. With the index, a call that is repeated adds nothing.
if operation == 'append' then
  local lengths = {}
  for at, log in ipairs(KEYS) do
    lengths[at] = redis.call('LLEN', log)
    if lengths[at] == tonumber(ARGV[2 * at]) then lengths[at] = redis.call('RPUSHX', log, ARGV[2 * at + 1]) end
  end
  return lengths
end

local lease, retention, background = tonumber(ARGV[2]), tonumber(ARGV[3]), KEYS[1]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

if operation == 'lapsed' then return redis.call('ZRANGEBYSCORE', background, '-inf', now, 'LIMIT', 0, ARGV[4]) end

-- The nth response of the call. `token` is the one that the caller has named its list by, and `current` is false if
-- the response is gone. `ends` is nil if it is that or finished.
local function response(n)
  local it = {hash = KEYS[2 * n], log = KEYS[2 * n + 1], key = ARGV[2 * n + 2], token = ARGV[2 * n + 3]}
  local fields = redis.call('HMGET', it.hash, 'token', 'lease')
  it.current, it.ends = fields[1], tonumber(fields[2])
  it.is_held_by_caller = it.current == it.token and it.ends
  return it
end

-- How long a response is kept, and when its lease ends. Writing a number out costs more than a command, so it is done
-- once, and not for each of a renewal's leases.
local function times(span) return {kept = string.format('%d', span + retention), ends = string.format('%d', now + span)} end
local held, free = times(lease), times(0)

-- PEXPIRE comes first: a full Redis refuses a script only at its first write, and allows this one.
local function keep(it, span)
  redis.call('PEXPIRE', it.hash, span.kept)
  redis.call('PEXPIRE', it.log, span.kept)
end

local function set_lease(it, span)
  keep(it, span)
  redis.call('HSET', it.hash, 'lease', span.ends)
  redis.call('ZADD', background, 'XX', span.ends, it.key)
end

local function finish(it)
  keep(it, free)
  redis.call('HDEL', it.hash, 'lease', 'request')
  redis.call('ZREM', background, it.key)
end

if operation == 'renew' then
  local lost = {}
  for n = 1, (#KEYS - 1) / 2 do
    local it = response(n)
    if it.is_held_by_caller then set_lease(it, held) else lost[#lost + 1] = it.token end
  end
  return lost
end

local it = response(1)

if operation == 'check' then
  -- No such list exists, so nothing is written. A Redis that is full or read-only refuses it all the same.
  redis.call('RPUSHX', it.log, '')
  return

elseif operation == 'create' then
  local state, unconfirmed, input, request = ARGV[6], tonumber(ARGV[7]), ARGV[8], ARGV[9]
  if it.current then return end
  redis.call('HSET', it.hash, 'token', it.token, 'input', input, 'request', request)
  for at = 10, #ARGV do redis.call('RPUSH', it.log, ARGV[at]) end
  if state == 'finished' then finish(it) else set_lease(it, held) end
  if state == 'background' then redis.call('ZADD', background, times(unconfirmed).ends, it.key) end
  return

elseif operation == 'confirm' then
  if it.ends then redis.call('ZADD', background, 'XX', string.format('%d', it.ends), it.key) end
  return

elseif operation == 'release' or operation == 'park' or operation == 'finish' then
  if not it.is_held_by_caller then return end
  -- After a failover the log may lack its end. Somebody must then take over, or it would be in progress for ever.
  local is_whole = operation == 'finish' and redis.call('LLEN', it.log) >= tonumber(ARGV[6])
  if is_whole then finish(it) else set_lease(it, free) end
  if operation == 'park' then redis.call('ZREM', background, it.key) end
  return
end

-- The rest are for any caller. Each returns the token and then its result, so one that has named another list can ask again.
if it.current and it.current ~= it.token then return {it.current, false} end
local length = redis.call('LLEN', it.log)

if operation == 'claim' then
  local mode, token = ARGV[6], ARGV[7]
  if not it.ends or length == 0 then
    -- It has finished, has expired, or was evicted in whole or in part.
    redis.call('ZREM', background, it.key)
    return {it.current, false}
  end
  local is_granted = mode == 'force' or (mode == 'lapsed' and it.ends <= now) or mode == it.token or token == it.token
  if not is_granted then return {it.current, false} end
  redis.call('RENAME', it.log, KEYS[4])
  it.log = KEYS[4]
  redis.call('HSET', it.hash, 'token', token)
  if mode == 'lapsed' then redis.call('ZADD', background, now, it.key) end
  set_lease(it, held)
  return {it.current, length}

elseif operation == 'read' then
  if not it.current or length == 0 then return {it.current, false} end
  local from, most = tonumber(ARGV[6]), tonumber(ARGV[7])
  local records = most > 0 and redis.call('LRANGE', it.log, from, from + most - 1) or {}
  return {it.current, {records, length, (it.ends or 0) > now and 1 or 0}}

elseif operation == 'delete' then
  if not it.current then return {false, false} end
  redis.call('UNLINK', it.hash, it.log)
  redis.call('ZREM', background, it.key)
  return {it.current, 1}
end
