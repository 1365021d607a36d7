-- Switches the membership hash to format 2, unless a node of format 1 is alive or a shard is full.
-- Returns the migration's status, and the count of live format-1 nodes.
local membership, node_timeout, ttl, has_capacity = KEYS[1], tonumber(ARGV[1]), ARGV[2], ARGV[3] == '1'

local format, is_migrating = unpack(redis.call('HMGET', membership, 'format', 'migrating'))
if format == '2' then return { is_migrating and 'migrating' or 'complete', 0 } end
-- Without the hash, Redis is either new, or has conversations that outlived it.
if format and format ~= '1' then return redis.error_reply('FORMAT ' .. format) end

local time = redis.call('TIME')
local now, live_count = time[1] * 1000 + math.floor(time[2] / 1000), 0
for _, value in ipairs(redis.call('HVALS', membership)) do
  local sent_at = value:match('^(%d+) ')
  if sent_at and now - sent_at < node_timeout then live_count = live_count + 1 end
end
if live_count > 0 or not has_capacity then return { 'blocked', live_count } end

redis.call('HSET', membership, 'format', 2, 'migrating', 1)
redis.call('PEXPIRE', membership, ttl)
return { 'migrating', 0 }
