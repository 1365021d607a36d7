-- Keeps an open conversation's keys from expiring. Returns its followers.
schedule(ARGV[2], ARGV[3])
return redis.call('HGET', state, 'followers') or ''
