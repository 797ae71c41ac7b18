// A one-sided call: one block makes the copies that the host posts to a mailbox.

// Waits for a command, and returns its length. Zero ends the call.
DEVICE u64 await_command(const ServeArguments& arguments, u64 position, u64* addresses) {
  const u64 mailbox = arguments.mailbox;
  for (;; rest()) {
    const bool is_posted = load_acquire(FIELD(mailbox, Mailbox, posted)) > position;
    if (load_flag(FIELD(arguments.health, Health, abort)) != 0) return 0;
    if (is_posted) break;
  }
  const u64 command =
      FIELD(mailbox, Mailbox, commands) + position % kMailboxCommands * sizeof(Command);
  addresses[0] = load_acquire(FIELD(command, Command, source));
  addresses[1] = load_acquire(FIELD(command, Command, destination));
  const u64 bytes = load_acquire(FIELD(command, Command, bytes));
  if (bytes == 0) store_counter(FIELD(mailbox, Mailbox, done), position + 1);
  return bytes;
}

DEVICE void serve(const ServeArguments& arguments) {
  SHARED u64 addresses[2];
  SHARED u64 bytes;
  const u64 mailbox = arguments.mailbox;
  const bool leads = thread_index() == 0;
  u64 position = 0;
  if (leads) {
    position = load_acquire(FIELD(mailbox, Mailbox, done));
    store_counter(FIELD(mailbox, Mailbox, ticket), arguments.ticket);
    // Publishes the ticket.
    fence();
    store_counter(FIELD(mailbox, Mailbox, started), position + 1);
  }
  for (;;) {
    if (leads) bytes = await_command(arguments, position, addresses);
    barrier();
    if (bytes == 0) return;
    Recipe copy = {};
    copy.count = bytes;
    copy.method = kCopy;
    copy.element_bytes = copy.sources = copy.destinations = 1;
    reduce_plain(copy, addresses, 0, 0, 1);
    barrier();
    if (leads) {
      // Publishes what the block stored before the barrier.
      fence();
      store_counter(FIELD(mailbox, Mailbox, done), ++position);
    }
  }
}
