-- The prelude of every script about one conversation.
--
-- `state` is a hash: the number of the newest batch (`head`) and its `writer`, the `snapshot` and the last batch that
-- it `covers`, the blobs, the fencing tokens of the `followers`, and under each token the last batch that it has saved.
-- `expires` is the end of its retention, and `corrupt` marks one that could not be migrated. Scripts ignore other fields.
-- A large `snapshot` is a manifest, and each of its chunks is in a field named `chunk:` and the chunk's hash.
-- `log` is a stream with an entry for each batch, whose one field is named after the writer of the batch before.
local state, log, due, open = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local token, id = ARGV[1], state:sub(-32)

local function get_node_id(follower)
  return follower:sub(1, 16)
end

local function publish(follower, message)
  redis.call('SPUBLISH', state:sub(1, -33) .. 'node:' .. get_node_id(follower), message)
end

local function extract_batches(entries)
  local batches = {}
  for index, entry in ipairs(entries) do
    batches[index] = entry[2][2]
  end
  return batches
end

-- Returns nothing unless the caller is a follower, and the stream continues from the batch that it saw last.
-- A token writes each number due_at most once, so a number and its writer distinguish a batch from one that replaced it.
local function check_fence(seen, seen_writer)
  local head, writer, followers = unpack(redis.call('HMGET', state, 'head', 'writer', 'followers'))
  if not (followers and followers:find(token, 1, true)) then return end
  head, seen = tonumber(head), tonumber(seen)
  local unseen = seen < head and redis.call('XRANGE', log, seen + 1, '+') or {}
  if #unseen == head - seen and seen_writer == (unseen[1] and unseen[1][2][1] or writer) then
    return head, writer, followers, unseen
  end
end

-- Drops the batches that the snapshot covers and that no follower can still ask for.
local function trim_log(followers)
  local min_saved = tonumber(redis.call('HGET', state, 'covers'))
  for follower in followers:gmatch('%x+') do
    min_saved = math.min(min_saved, tonumber(redis.call('HGET', state, follower)))
  end
  redis.call('XTRIM', log, 'MINID', min_saved + 1)
end

local function remove_follower(followers, follower)
  redis.call('HDEL', state, follower)
  redis.call('ZREM', open, follower .. id)
  return (followers:gsub(follower .. ' ', ''))
end

-- Returns the entries after the snapshot, or nothing if any is missing or the hash is incomplete.
local function read_uncovered_entries()
  local head, covers, followers = unpack(redis.call('HMGET', state, 'head', 'covers', 'followers'))
  head, covers = tonumber(head), tonumber(covers)
  if not (head and covers and followers and redis.call('TYPE', log).ok == 'stream') then return end
  local entries = redis.call('XRANGE', log, covers + 1, '+')
  if #entries == head - covers then return entries end
end

-- Returns the fields of the chunks that `snapshot` lists, in order.
local function list_chunk_fields(snapshot)
  local fields = {}
  if snapshot and snapshot:byte(1) == 0 then
    for index = 2, #snapshot - 15, 16 do
      fields[#fields + 1] = 'chunk:' .. snapshot:sub(index, index + 15)
    end
  end
  return fields
end

local function create_conversation(format)
  redis.call('UNLINK', state, log)
  redis.call('HSET', state, 'format', format, 'head', 0, 'writer', token, 'covers', 0, 'followers', '')
  redis.call('XADD', log, 'MAXLEN', 0, '0-1', '', '')
end

local function remove_conversation()
  redis.call('UNLINK', state, log)
  redis.call('ZREM', due, id)
end

local function schedule(due_at, ttl)
  redis.call('ZADD', due, due_at, id)
  redis.call('PEXPIRE', state, ttl)
  redis.call('PEXPIRE', log, ttl)
  for _, shared in ipairs({ due, open }) do
    if redis.call('PTTL', shared) < tonumber(ttl) then redis.call('PEXPIRE', shared, ttl) end
  end
end
