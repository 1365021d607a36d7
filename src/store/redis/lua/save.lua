-- Stores a checkpoint. After its snapshot come the fields to set, each with its value, then the fields to delete.
-- Returns 'fenced', 'saved', or 'incomplete' if a chunk of the snapshot is neither stored nor among those fields.
local covers, snapshot, first_delete = tonumber(ARGV[4]), ARGV[5], 7 + 2 * ARGV[6]

local head, _, followers = check_fence(ARGV[2], ARGV[3])
if not head then return 'fenced' end

if covers > tonumber(redis.call('HGET', state, 'covers')) then
  local stored_chunks = list_chunk_fields(redis.call('HGET', state, 'snapshot'))
  local is_present, is_required = {}, {}
  for _, field in ipairs(stored_chunks) do
    is_present[field] = true
  end
  for index = 7, first_delete - 1, 2 do
    is_present[ARGV[index]] = true
  end
  for _, field in ipairs(list_chunk_fields(snapshot)) do
    if not is_present[field] then return 'incomplete' end
    is_required[field] = true
  end
  for _, field in ipairs(stored_chunks) do
    if not is_required[field] then redis.call('HDEL', state, field) end
  end
  for index = 7, first_delete - 1, 2 do
    redis.call('HSET', state, ARGV[index], ARGV[index + 1])
  end
  for index = first_delete, #ARGV do
    redis.call('HDEL', state, ARGV[index])
  end
  redis.call('HSET', state, 'covers', covers, 'snapshot', snapshot)
end
redis.call('HSET', state, token, covers)
trim_log(followers)
return 'saved'
