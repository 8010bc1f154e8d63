package gpumem

// applyAll runs a call's options on its settings. A nil option does nothing.
func applyAll[Settings any, Option ~func(*Settings)](opts []Option) Settings {
	if len(opts) == 0 {
		var none Settings // apart from the one below, which escapes to the heap
		return none
	}
	var settings Settings
	for _, opt := range opts {
		if opt != nil {
			opt(&settings)
		}
	}
	return settings
}
