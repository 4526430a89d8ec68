// Storage, a Service Bus topic and three managed identities, for wakeq with create=False.
// This file compiles, but it has never been deployed: read it, and run what-if first.

@description('The start of every name: lowercase letters and digits.')
@minLength(3)
@maxLength(11)
param prefix string = 'wakeq'

param location string = resourceGroup().location

@description('Every queue, shard and dead-letter queue. `wakeq provision --dry-run` lists them.')
param queueNames array = ['charges', 'charges-poison']

// Neither of these makes a subscription by default: one that nobody reads can fill the topic, and
// a full topic refuses every trigger.
@description('One for each listener process, or one that they share along with poll=.')
param listenerSubscriptions array

@description('The subscription of `wakeq agent`. Leave it empty if you run no agent.')
param agentSubscription string = ''

var name = '${prefix}${uniqueString(resourceGroup().id)}'

var roles = {
  queueSender: 'c6a89b2d-59bc-44d0-9896-0f6e12d7b80a' // Storage Queue Data Message Sender
  queueReader: '19e7f393-937e-4f77-808e-94535e297925' // Storage Queue Data Reader
  queueContributor: '974c5e8b-45b9-4653-ba55-5f855dd0fb88' // Storage Queue Data Contributor
  blobContributor: 'ba92f5b4-2d11-453d-a403-e96b0029c9fe' // Storage Blob Data Contributor
  tableReader: '76199698-9eea-4c19-bc75-cec21354c6b6' // Storage Table Data Reader
  tableContributor: '0a9a7e1f-b9d0-4cc4-a60d-0319b160aaa3' // Storage Table Data Contributor
  busSender: '69a216fc-b8fb-44d8-bc22-1f3c2cd27a39' // Azure Service Bus Data Sender
  busReceiver: '4f6d3b9b-027b-4f4c-9142-0e5a2a2247e0' // Azure Service Bus Data Receiver
}

var identityNames = ['publisher', 'listener', 'agent']
var publisher = 0
var listener = 1
var agent = 2

var queueRoles = [roles.queueSender, roles.queueContributor, roles.queueReader] // By identity.
var tableRoles = [roles.tableContributor, roles.tableContributor, roles.tableReader]
var subscriptionNames = concat(listenerSubscriptions, empty(agentSubscription) ? [] : [agentSubscription])

resource identities 'Microsoft.ManagedIdentity/userAssignedIdentities@2023-01-31' = [
  for identity in identityNames: {
    name: '${prefix}-${identity}'
    location: location
  }
]

resource storage 'Microsoft.Storage/storageAccounts@2023-01-01' = {
  name: name
  location: location
  kind: 'StorageV2'
  sku: { name: 'Standard_LRS' }
  properties: {
    allowBlobPublicAccess: false
    allowSharedKeyAccess: false
    minimumTlsVersion: 'TLS1_2'
    supportsHttpsTrafficOnly: true
  }

  resource queueService 'queueServices' = {
    name: 'default'

    resource queues 'queues' = [for queue in queueNames: { name: queue }]
  }

  resource blobService 'blobServices' = {
    name: 'default'

    resource largeItems 'containers' = {
      name: 'wakeq-blobs'
    }
  }

  resource tableService 'tableServices' = {
    name: 'default'

    resource records 'tables' = {
      name: 'wakeq'
    }
  }
}

resource bus 'Microsoft.ServiceBus/namespaces@2021-11-01' = {
  name: name
  location: location
  sku: { name: 'Standard' } // Basic has no topics.
  properties: { disableLocalAuth: true }

  resource topic 'topics' = {
    name: 'wakeq-triggers'

    resource subscriptions 'subscriptions' = [
      for subscriptionName in subscriptionNames: {
        name: subscriptionName
        // A process that comes back has no use for old triggers.
        properties: { defaultMessageTimeToLive: 'PT2M' }
      }
    ]
  }
}

resource onQueues 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for (role, who) in queueRoles: {
    name: guid(storage.id, identities[who].id, role)
    scope: storage
    properties: {
      principalId: identities[who].properties.principalId
      principalType: 'ServicePrincipal'
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', role)
    }
  }
]

resource onLargeItems 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for who in [publisher, listener]: {
    name: guid(storage.id, identities[who].id, roles.blobContributor)
    scope: storage::blobService::largeItems
    properties: {
      principalId: identities[who].properties.principalId
      principalType: 'ServicePrincipal'
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.blobContributor)
    }
  }
]

resource onRecords 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for (role, who) in tableRoles: {
    name: guid(storage.id, identities[who].id, role)
    scope: storage::tableService::records
    properties: {
      principalId: identities[who].properties.principalId
      principalType: 'ServicePrincipal'
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', role)
    }
  }
]

resource onTopic 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for who in [publisher, listener]: {
    name: guid(bus.id, identities[who].id, roles.busSender)
    scope: bus::topic
    properties: {
      principalId: identities[who].properties.principalId
      principalType: 'ServicePrincipal'
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.busSender)
    }
  }
]

resource onSubscriptions 'Microsoft.Authorization/roleAssignments@2022-04-01' = [
  for (subscriptionName, i) in subscriptionNames: {
    name: guid(bus.id, identities[i < length(listenerSubscriptions) ? listener : agent].id, subscriptionName)
    scope: bus::topic::subscriptions[i]
    properties: {
      principalId: identities[i < length(listenerSubscriptions) ? listener : agent].properties.principalId
      principalType: 'ServicePrincipal'
      roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', roles.busReceiver)
    }
  }
]

output WAKEQ_STORAGE string = storage.properties.primaryEndpoints.queue
output WAKEQ_BUS string = split(split(bus.properties.serviceBusEndpoint, '/')[2], ':')[0]
output clientIds object = {
  publisher: identities[publisher].properties.clientId
  listener: identities[listener].properties.clientId
  agent: identities[agent].properties.clientId
}
