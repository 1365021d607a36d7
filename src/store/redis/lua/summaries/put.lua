-- Replaces a conversation's summary, or without ARGV[3] and on, removes it. Returns the owner's total.
local id, orphaned_before, stored_bytes, active_at, expires_at, listing, ttl = unpack(ARGV)

local function build_member(member_id, time)
  return ('0'):rep(20 - #time) .. time .. member_id
end

local function remove_summary(removed_id)
  local size, time = read_summary(removed_id)
  if not size then return end
  redis.call('HDEL', summaries, removed_id)
  redis.call('ZREM', activity, build_member(removed_id, time))
  if size ~= '0' then redis.call('HINCRBY', summaries, 'total', '-' .. size) end
end

for _, oldest in ipairs(redis.call('ZRANGE', activity, 0, 1)) do
  local _, _, expiry = read_summary(oldest:sub(-32))
  if expiry and tonumber(expiry) < tonumber(orphaned_before) then remove_summary(oldest:sub(-32)) end
end
remove_summary(id)

if stored_bytes then
  redis.call('HSET', summaries, id, table.concat({ stored_bytes, active_at, expires_at, listing }, ' '))
  redis.call('ZADD', activity, 0, build_member(id, active_at))
  redis.call('HINCRBY', summaries, 'total', stored_bytes)
  for _, key in ipairs(KEYS) do
    if redis.call('PTTL', key) < tonumber(ttl) then redis.call('PEXPIRE', key, ttl) end
  end
elseif redis.call('EXISTS', activity) == 0 then
  redis.call('DEL', summaries)
end
return redis.call('HGET', summaries, 'total') or 0
