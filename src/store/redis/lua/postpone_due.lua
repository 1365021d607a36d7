-- Makes the conversations ARGV[2] and on due again at ARGV[1]. It is a script so that it also runs on a full Redis.
for index = 2, #ARGV do
  redis.call('ZADD', KEYS[1], 'XX', ARGV[1], ARGV[index])
end
