-- Appends ARGV[4] and on, if any, and publishes them to the other followers. Returns the unseen batches before them.
local MAX_PUBLISHED_BYTES = 65536

local head, writer, followers, unseen = check_fence(ARGV[2], ARGV[3])
if not head then return false end

if ARGV[4] then
  local size = 0
  for index = 4, #ARGV do
    local previous_writer = index == 4 and writer or token
    if not redis.call('XADD', log, 'NOMKSTREAM', head + index - 3, previous_writer, ARGV[index]) then return false end
    size = size + #ARGV[index]
  end
  redis.call('HSET', state, 'head', head + #ARGV - 3, 'writer', token)

  if #followers > #token + 1 then
    local message = 'P' .. id
    if size <= MAX_PUBLISHED_BYTES then
      local parts = { 'B', id, writer, token, struct.pack('>I8', head) }
      for index = 4, #ARGV do
        parts[#parts + 1] = struct.pack('>I4', #ARGV[index])
        parts[#parts + 1] = ARGV[index]
      end
      message = table.concat(parts)
    end
    for follower in followers:gmatch('%x+') do
      if follower ~= token then publish(follower, message) end
    end
  end
end
return { extract_batches(unseen), writer }
