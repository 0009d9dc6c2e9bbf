-- Holders and their leases.

local LEASES = PREFIX .. 'leases' -- every holder, by when its lease ends
local NUMBERS = PREFIX .. 'numbers' -- of each one's last exchange that claimed jobs
local WORKERS = PREFIX .. 'workers' -- when each that has an `about` was last seen, and that text

local function renew()
  call('ZADD', LEASES, now + request.lease, request.holder)
end
