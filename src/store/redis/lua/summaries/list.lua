-- Returns up to ARGV[2] summaries before the bound ARGV[1], the most recently active first.
local rows = {}
for _, member in ipairs(redis.call('ZRANGE', activity, ARGV[1], '-', 'BYLEX', 'REV', 'LIMIT', 0, ARGV[2])) do
  local row = { member:sub(-32), read_summary(member:sub(-32)) }
  if row[2] then rows[#rows + 1] = row end
end
return rows
