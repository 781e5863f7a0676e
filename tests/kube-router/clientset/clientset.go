// Set-up puts this in the place of client-go's clientset, which would have every API group
// compiled. The firewall uses the clientset only to read its own Node.
package kubernetes

import (
	"context"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

type Interface struct{ Core rest.Interface }

func (api Interface) CoreV1() Interface { return api }

func (api Interface) Nodes() Interface { return api }

func (api Interface) Get(ctx context.Context, name string, _ meta.GetOptions) (*core.Node, error) {
	node := &core.Node{}
	return node, api.Core.Get().Resource("nodes").Name(name).Do(ctx).Into(node)
}
