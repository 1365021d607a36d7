-- Makes the caller its node's one follower, and reads the conversation.
local format, due_at, ttl = ARGV[2], ARGV[3], ARGV[4]

local stored_format = redis.call('HGET', state, 'format')
if not stored_format then
  create_conversation(format)
elseif stored_format ~= format then
  return redis.error_reply('FORMAT ' .. stored_format)
end

local writer, covers, snapshot, followers, is_corrupt =
  unpack(redis.call('HMGET', state, 'writer', 'covers', 'snapshot', 'followers', 'corrupt'))
if is_corrupt then return redis.error_reply('CORRUPT ' .. state .. ' was corrupt before its migration') end
local entries = read_uncovered_entries()
if not (entries and writer) then return redis.error_reply('CORRUPT part of the stream ' .. log .. ' is missing') end

local earlier = followers:match(get_node_id(token) .. '%x+')
if earlier then followers = remove_follower(followers, earlier) end
redis.call('HSET', state, 'followers', followers .. token .. ' ', token, covers)
redis.call('ZADD', open, 0, token .. id)
schedule(due_at, ttl)
local chunks = {}
for index, field in ipairs(list_chunk_fields(snapshot)) do
  chunks[index] = redis.call('HGET', state, field)
end
return { covers, snapshot, chunks, extract_batches(entries), writer, followers }
