// kube-router's firewall, embedded as k3s embeds it, with kube-router's own flags.
//
// Its own main would also have a BGP speaker, Docker's client and the AWS SDK compiled. This
// release has known flaws, and is for the lab alone.
package main

import (
	"context"
	"sync"

	"github.com/cloudnativelabs/kube-router/v2/pkg/controllers/netpol"
	"github.com/cloudnativelabs/kube-router/v2/pkg/healthcheck"
	"github.com/cloudnativelabs/kube-router/v2/pkg/options"
	"github.com/spf13/pflag"
	core "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
)

func main() {
	config := options.NewKubeRouterConfig()
	config.AddFlags(pflag.CommandLine)
	pflag.Parse()

	scheme := runtime.NewScheme()
	check(core.AddToScheme(scheme))
	check(networking.AddToScheme(scheme))
	coreAPI := client(config.Master, "/api", core.SchemeGroupVersion, scheme)
	networkingAPI := client(config.Master, "/apis", networking.SchemeGroupVersion, scheme)
	pods := watch(coreAPI, "pods", &core.Pod{})
	namespaces := watch(coreAPI, "namespaces", &core.Namespace{})
	policies := watch(networkingAPI, "networkpolicies", &networking.NetworkPolicy{})

	iptables, ipsets, err := netpol.NewIPTablesHandlers(config)
	check(err)
	controller, err := netpol.NewNetworkPolicyController(kubernetes.Interface{Core: coreAPI},
		config, pods, policies, namespaces, &sync.Mutex{}, iptables, ipsets)
	check(err)
	for informer, handler := range map[cache.SharedIndexInformer]cache.ResourceEventHandler{
		pods:       controller.PodEventHandler,
		namespaces: controller.NamespaceEventHandler,
		policies:   controller.NetworkPolicyEventHandler,
	} {
		_, err = informer.AddEventHandler(handler)
		check(err)
	}

	// The controller blocks unless its heartbeats are read.
	heartbeats := make(chan *healthcheck.ControllerHeartbeat)
	go func() {
		for range heartbeats {
		}
	}()
	var running sync.WaitGroup
	running.Add(1)
	controller.Run(heartbeats, context.Background().Done(), &running)
}

func client(host, path string, group schema.GroupVersion, scheme *runtime.Scheme) rest.Interface {
	codecs := serializer.NewCodecFactory(scheme).WithoutConversion()
	content := rest.ContentConfig{GroupVersion: &group, NegotiatedSerializer: codecs}
	api, err := rest.RESTClientFor(&rest.Config{Host: host, APIPath: path, ContentConfig: content})
	check(err)
	return api
}

// Returns once the informer has listed the resource.
func watch(api rest.Interface, resource string, kind runtime.Object) cache.SharedIndexInformer {
	source := cache.NewListWatchFromClient(api, resource, core.NamespaceAll, fields.Everything())
	indexers := cache.Indexers{cache.NamespaceIndex: cache.MetaNamespaceIndexFunc}
	informer := cache.NewSharedIndexInformer(source, kind, 0, indexers)
	never := context.Background().Done()
	go informer.Run(never)
	cache.WaitForCacheSync(never, informer.HasSynced)
	return informer
}

func check(err error) {
	if err != nil {
		klog.Fatal(err)
	}
}
