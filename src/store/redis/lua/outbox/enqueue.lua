-- Adds events, each given as its key, time and body. Returns how many events it drops to stay within the limit.
local max_bytes, ttl = tonumber(ARGV[1]), ARGV[2]
for index = 3, #ARGV, 3 do
  local key, created_at, body = ARGV[index], ARGV[index + 1], ARGV[index + 2]
  if redis.call('HSETNX', bodies, key, body) == 1 then
    redis.call('HINCRBY', bodies, 'total', #body)
    redis.call('HSET', attempts, key, 0)
    redis.call('ZADD', due, created_at, key)
    redis.call('ZADD', created, created_at, key)
    redis.call('ZADD', keys, 0, format_member(key, created_at))
    redis.call('ZINCRBY', owners, #body, get_owner(key))
  end
end

local dropped_count = 0
while read_total() > max_bytes do
  local largest_owner = redis.call('ZRANGE', owners, -1, -1)[1]
  if not largest_owner then break end
  dropped_count = dropped_count + remove_oldest_events(largest_owner, 1)
end
for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, ttl) end
return dropped_count
