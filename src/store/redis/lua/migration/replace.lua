-- Replaces a format-1 conversation, and fences its followers. Returns 0 if it has changed since it was read.
-- For the outcome 'converted', ARGV[8] and on are the new hash's fields and values.
local outcome, due_at, ttl = ARGV[5], tonumber(ARGV[6]), ARGV[7]

local format, head, writer, covers, followers =
  unpack(redis.call('HMGET', state, 'format', 'head', 'writer', 'covers', 'followers'))
if format ~= '1' or (head or '') ~= ARGV[2] or (writer or '') ~= ARGV[3] or (covers or '') ~= ARGV[4] then return 0 end

for follower in (followers or ''):gmatch('%x+') do
  remove_follower(followers, follower)
end
if outcome == 'empty' then
  remove_conversation()
  return 1
elseif outcome == 'corrupt' then
  redis.call('HSET', state, 'format', 2, 'followers', '', 'corrupt', 1)
else
  create_conversation(2)
  for index = 8, #ARGV, 2 do
    redis.call('HSET', state, ARGV[index], ARGV[index + 1])
  end
end
schedule(math.min(due_at, tonumber(redis.call('ZSCORE', due, id)) or due_at), ttl)
return 1
