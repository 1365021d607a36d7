-- Records a node's heartbeat. Returns the latest store time of any node, and for each node: its id,
-- the age of its last heartbeat in milliseconds, and its status.
local membership, format, node, status, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]

local stored_format = redis.call('HGET', membership, 'format')
if stored_format and stored_format ~= format then return redis.error_reply('FORMAT ' .. stored_format) end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local store_time = math.max(tonumber(ARGV[5]), tonumber(redis.call('HGET', membership, 'store_time')) or 0)
redis.call('HSET', membership, 'format', format, 'store_time', store_time, 'redis_time', now, node, now .. ' ' .. status)
redis.call('PEXPIRE', membership, ttl)

local fields, nodes = redis.call('HGETALL', membership), {}
for index = 1, #fields, 2 do
  local sent_at, node_status = fields[index + 1]:match('^(%d+) (.*)$')
  if sent_at then nodes[#nodes + 1] = { fields[index], math.max(now - sent_at, 0), node_status } end
end
return { store_time, nodes }
