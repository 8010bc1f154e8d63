package observe

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/share"
)

type serverCollector struct {
	server *share.Server
	descs  map[string]*prometheus.Desc
}

// NewServerCollector returns the metrics of a server's models, and of the members of its budget:
//
//	gpumem_shared_budget_limit_bytes, gpumem_shared_budget_held_bytes                    {device}
//	gpumem_member_held_bytes, gpumem_member_guarantee_bytes, gpumem_member_wanted_bytes  {device, member}
//	gpumem_member_state                                                                  {device, member, state}
//	gpumem_model_size_bytes, gpumem_model_reserved_bytes, gpumem_model_wanted_bytes,
//	gpumem_model_clients, gpumem_model_generation                                        {device, model}
//	gpumem_model_state                                                                   {device, model, state}
//
// Members of one name are summed, so a state's value is how many of them are in it. A nil server has no metrics.
func NewServerCollector(server *share.Server) prometheus.Collector {
	c := &serverCollector{server, map[string]*prometheus.Desc{}}
	device := prometheus.Labels{"device": control.StatusOf(server).Device}
	describe := func(name, help string, labels ...string) {
		c.descs[name] = prometheus.NewDesc("gpumem_"+name, help, labels, device)
	}
	describe("shared_budget_limit_bytes", "The budget that the server keeps.")
	describe("shared_budget_held_bytes", "Bytes granted to all members.")
	describe("member_held_bytes", "Bytes granted to the member.", "member")
	describe("member_guarantee_bytes", "Bytes that the member always holds.", "member")
	describe("member_wanted_bytes", "Further bytes that the member waits for.", "member")
	describe("member_state", "Members of that name in that state.", "member", "state")
	describe("model_size_bytes", "Bytes in the model's tensors.", "model")
	describe("model_reserved_bytes", "Bytes that the model's generations hold.", "model")
	describe("model_wanted_bytes", "Bytes that the model waits for.", "model")
	describe("model_clients", "Clients that use the model or wait for it.", "model")
	describe("model_generation", "The generation in service, or 0.", "model")
	describe("model_state", "1 for the state that the model is in.", "model", "state")
	return c
}

func (c *serverCollector) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		out <- desc
	}
}

func (c *serverCollector) Collect(out chan<- prometheus.Metric) {
	type series struct {
		metric string
		count  int
		labels [2]string
	}
	sums := map[series]float64{}
	add := func(metric string, value float64, labels ...string) {
		s := series{metric: metric, count: len(labels)}
		for i, label := range labels {
			s.labels[i] = display.Printable(label) // The text format lets through what a terminal acts on.
		}
		sums[s] += value
	}
	status := control.StatusOf(c.server)
	if status.BudgetBytes > 0 {
		add("shared_budget_limit_bytes", float64(status.BudgetBytes))
		add("shared_budget_held_bytes", float64(status.HeldBytes))
	}
	for _, m := range status.Members {
		add("member_held_bytes", float64(m.HeldBytes), m.Name)
		add("member_guarantee_bytes", float64(m.GuaranteeBytes), m.Name)
		add("member_wanted_bytes", float64(m.WantedBytes), m.Name)
		add("member_state", 1, m.Name, m.State)
	}
	for _, m := range status.Models {
		add("model_size_bytes", float64(m.Bytes), m.Name)
		add("model_reserved_bytes", float64(m.ReservedBytes), m.Name)
		add("model_wanted_bytes", float64(m.WantedBytes), m.Name)
		add("model_clients", float64(m.Clients), m.Name)
		add("model_generation", float64(m.Generation), m.Name)
		add("model_state", 1, m.Name, m.State)
	}
	for s, sum := range sums {
		out <- prometheus.MustNewConstMetric(c.descs[s.metric], prometheus.GaugeValue, sum, s.labels[:s.count]...)
	}
}
