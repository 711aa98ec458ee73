#include "ada_matrices.h"

namespace pyccr {

void ada_matrices(const AdaMatricesParams& params, LaunchOptions) {
  for (int64_t sample = 0; sample < params.draw.size[0]; ++sample) {
    ada::write_inverse_matrix(params, sample);
    ada::write_color_matrix(params, sample);
  }
}

}  // namespace pyccr
