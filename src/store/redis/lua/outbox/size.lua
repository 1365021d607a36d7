-- Returns the number of events, and the bytes of their bodies.
return { redis.call('ZCARD', keys), read_total() }
