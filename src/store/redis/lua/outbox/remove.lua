-- Removes up to 256 events of the owner ARGV[1]. Returns how many.
return remove_oldest_events(ARGV[1], 256)
