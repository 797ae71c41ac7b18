// The logger that an NCCL plugin is given. It formats a line, and hands it to log.rs.

#include <stdarg.h>
#include <stdio.h>

enum { kTrace = 5 };

void anyccl_nccl_net_line(int level, const char *line);

void anyccl_nccl_net_logger(int level, unsigned long subsystems, const char *file, int number,
                            const char *format, ...) {
  (void)subsystems, (void)file, (void)number;
  if (level >= kTrace) return;
  char line[1024] = "";
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  anyccl_nccl_net_line(level, line);
}
