package gpumemtest

// KnowsResidency says whether poison reaches the middle of a large buffer.
var KnowsResidency = knowsResidency
