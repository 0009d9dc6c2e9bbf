#!lua flags=no-writes
-- include: base jobs rows

return rows(request.ids, request.payloads)
