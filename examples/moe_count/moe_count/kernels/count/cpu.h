#include "count/call.h"

namespace count {
inline int on_cpu(const Args& args, int experts) {
  return checked(args, experts, [&](const Job& job) {
    for (int expert = 0; expert < experts; expert++) job.counts[expert] = 0;
    for (i64 i = 0; i < job.length; i++)
      if (const int expert = job.expert_at(i, experts); expert >= 0) job.counts[expert]++;
    return true;
  });
}
}  // namespace count
