// Decides whether routing takes a call, whichever op it is of, and acts on that.
#pragma once

#include "binding/call/backends.h"
#include "binding/routing/override.h"

namespace cutlass_ops {

// Also the calls that torch is expected to run faster.
void set_routes_everything(bool everything);

// Who has this thread's calls stay with torch, to time them. Those of the tuner are not counted.
enum class Timer { none, inductor, tuner };

// Returns the earlier value.
Timer set_timer(Timer timer);

bool is_timed_by_tuner();

// A dense CUDA tensor with no lazy negation or conjugation, and no names.
bool is_plain(const Tensor& tensor);

// The result's shape, or else why torch is to run the call, or refuse it in its own words.
struct Verdict {
  const char* kept_because;
  c10::SymDimVector shape;
  std::optional<Problem> problem;  // if the menu could serve it
};

Verdict judge(const Arguments& arguments, const OptionalTensor& out);

// Replaces the arguments on the stack with the result, ours or torch's. Ours goes into `out`, or
// else into a new contiguous tensor.
void follow(const Verdict& verdict, Override& own, const Arguments& arguments,
            const OptionalTensor& out, c10::DispatchKeySet keys, torch::jit::Stack* stack);

}  // namespace cutlass_ops
