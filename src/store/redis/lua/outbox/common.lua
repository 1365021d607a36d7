-- The prelude of every script about the outbox. An event's key is its owner and then its id, in hex digits.
--
-- `bodies` and `attempts` are hashes by key, and `bodies` also has the `total` of its bytes. The others are sorted sets:
-- `due` has keys by the time of the next attempt, `created` has them by the time of the event, and `owners` has owners
-- by the bytes of their bodies. `keys` is in lexical order, and has the event's time between each owner and id.
local bodies, attempts, due, created, keys, owners = unpack(KEYS)
local TIME_DIGITS = 16

local function get_owner(key)
  return key:sub(1, #key / 2)
end

local function format_member(key, created_at)
  return get_owner(key) .. string.format('%0' .. TIME_DIGITS .. '.0f', created_at) .. key:sub(#key / 2 + 1)
end

local function read_total()
  return tonumber(redis.call('HGET', bodies, 'total') or 0)
end

local function remove_event(key)
  local size, created_at = redis.call('HSTRLEN', bodies, key), redis.call('ZSCORE', created, key)
  if size > 0 then
    redis.call('HINCRBY', bodies, 'total', -size)
    local owner = get_owner(key)
    if tonumber(redis.call('ZINCRBY', owners, -size, owner)) <= 0 then redis.call('ZREM', owners, owner) end
  end
  for _, hash in ipairs({ bodies, attempts }) do redis.call('HDEL', hash, key) end
  for _, set in ipairs({ due, created }) do redis.call('ZREM', set, key) end
  if created_at then redis.call('ZREM', keys, format_member(key, created_at)) end
  if redis.call('EXISTS', keys) == 0 then redis.call('DEL', bodies) end
end

-- Removes up to `limit` of the oldest events of `owner`, and returns how many. `g` follows every hex digit.
local function remove_oldest_events(owner, limit)
  local members = redis.call('ZRANGE', keys, '[' .. owner, '(' .. owner .. 'g', 'BYLEX', 'LIMIT', 0, limit)
  for _, member in ipairs(members) do
    redis.call('ZREM', keys, member)
    remove_event(owner .. member:sub(#owner + TIME_DIGITS + 1))
  end
  if #members < limit then redis.call('ZREM', owners, owner) end
  return #members
end
