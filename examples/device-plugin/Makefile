# make INCLUDE=PREFIX/include  builds libanyccl_toy.so

INCLUDE ?= ../../plugin-api/include
CFLAGS ?= -O2
# A fused multiply-add would round once where the other devices round twice.
needed := -std=c11 -ffp-contract=off -pthread -I"$(INCLUDE)"
warnings := -Wall -Wextra -Wpedantic -Wno-unused-parameter

libanyccl_toy.so: device.c reduce.c reduce.h
	$(CC) $(needed) $(warnings) $(CFLAGS) -shared -fPIC device.c reduce.c -lm -o $@

.PHONY: lint
lint:
	$(CC) $(needed) $(warnings) -Werror -fsyntax-only device.c reduce.c
