-- Removes the caller from a corrupt conversation. Erases it if it has expired, or else makes it due at its expiry.
local now, default_expires_at, ttl_margin = tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]

local followers = remove_follower(redis.call('HGET', state, 'followers') or '', token)
if redis.call('EXISTS', state) == 0 then return end

local expires_at = tonumber(redis.call('HGET', state, 'expires')) or default_expires_at
if expires_at <= now then
  remove_conversation()
else
  redis.call('HSET', state, 'followers', followers, 'expires', expires_at)
  schedule(expires_at, expires_at - now + ttl_margin)
end
