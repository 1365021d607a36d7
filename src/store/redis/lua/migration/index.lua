-- Stores an index entry, unless it exists. It is a script so that it also runs on a full Redis.
redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])
