-- Returns up to `limit` events that are due, and makes them due again at `lease_end`.
local now, lease_end, limit = unpack(ARGV)
local rows = {}
for _, key in ipairs(redis.call('ZRANGE', due, '-inf', now, 'BYSCORE', 'LIMIT', 0, limit)) do
  local created_at, body = redis.call('ZSCORE', created, key), redis.call('HGET', bodies, key)
  if created_at and body then
    redis.call('ZADD', due, lease_end, key)
    rows[#rows + 1] = { key, tonumber(created_at), redis.call('HINCRBY', attempts, key, 1), body }
  else
    remove_event(key)
  end
end
return rows
