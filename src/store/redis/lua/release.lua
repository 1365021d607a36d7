-- Removes a follower. Without `saved`, it belongs to another node, which is dead.
local saved, now, due_at, ttl = tonumber(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]

local head, followers = unpack(redis.call('HMGET', state, 'head', 'followers'))
if not (followers and followers:find(token, 1, true)) then
  redis.call('ZREM', open, token .. id)
  return
end
followers = remove_follower(followers, token)
redis.call('HSET', state, 'followers', followers)
trim_log(followers)

if not saved then
  publish(token, 'P' .. id)
  schedule(now, ttl)
elseif followers ~= '' then
  return
elseif saved ~= tonumber(head) then
  -- The caller has not saved every batch, so its `due_at` may be stale.
  schedule(now, ttl)
elseif due_at ~= '' then
  schedule(due_at, ttl)
else
  remove_conversation()
end
