-- The prelude of every script about one owner's conversations.
--
-- `summaries` is a hash: the `total` of their stored bytes, and under each one's id its stored bytes, `active_at`,
-- `expires_at` and listing, separated by spaces. `activity` is a sorted set in lexical order, whose members are a
-- conversation's `active_at` in 20 digits, and then its id.
local summaries, activity = KEYS[1], KEYS[2]

local function read_summary(id)
  return (redis.call('HGET', summaries, id) or ''):match('^(%d+) (%d+) (%d+) (.*)$')
end
