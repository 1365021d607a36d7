-- Returns a format-1 conversation's hash, whether its log is complete, and the batches after its snapshot.
if redis.pcall('HGET', state, 'format') ~= '1' then return false end

local entries = read_uncovered_entries()
return { redis.call('HGETALL', state), entries and 1 or 0, extract_batches(entries or {}) }
