-- A worker that is stopping takes no more jobs.
end_boot(args.boot, false)
