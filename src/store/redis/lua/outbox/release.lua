-- Makes an event due at `retry_at`, or without that removes it.
local key, retry_at = unpack(ARGV)
if retry_at then redis.call('ZADD', due, 'XX', retry_at, key) else remove_event(key) end
