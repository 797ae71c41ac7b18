#pragma once

#include <anyccl_plugin.h>

// Runs a reduction now, on this thread.
void run_reduction(const AnycclReduction *reduction);
